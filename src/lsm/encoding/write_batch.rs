//! The writes of one commit, held in the form that a memtable stores.

use super::block::{BlockReader, BlockWriter, MARKER};
use super::keys::END;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpKind {
    /// A put of a key that the caller knows to be absent, or garbage. If the key is deleted soon
    /// after, neither write needs to reach a table.
    Insert = 1,
    Put = 2,
    Delete = 3,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Op<'a> {
    pub kind: OpKind,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// An operation starts with its kind, the key's length (`u16`) and the value's length (`u32`).
const OP_HEADER: usize = 7;

impl<'a> Op<'a> {
    /// The operation that `bytes` starts with, unless it is malformed.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&[kind, k0, k1, v0, v1, v2, v3], rest) = bytes.split_first_chunk::<OP_HEADER>()?;
        let kind = match kind {
            1 => OpKind::Insert,
            2 => OpKind::Put,
            3 => OpKind::Delete,
            _ => return None,
        };
        let (key, rest) = rest.split_at_checked(u16::from_le_bytes([k0, k1]).into())?;
        let value = rest.get(..u32::from_le_bytes([v0, v1, v2, v3]) as usize)?;
        if key.is_empty() {
            return None;
        }
        Some(Self { kind, key, value })
    }

    /// The key of an operation that is known to be sound.
    #[inline]
    pub fn decode_key(bytes: &'a [u8]) -> &'a [u8] {
        let rest = &bytes[OP_HEADER..];
        let key_len = u16::from_le_bytes([bytes[1], bytes[2]]);
        &rest[..key_len.into()]
    }

    pub fn encoded_len(&self) -> usize {
        OP_HEADER + self.key.len() + self.value.len()
    }

    /// The key's value after this operation.
    pub fn outcome(&self) -> Option<&'a [u8]> {
        match self.kind {
            OpKind::Insert | OpKind::Put => Some(self.value),
            OpKind::Delete => None,
        }
    }
}

/// The operations of one commit. Later operations on a key win over earlier ones.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WriteBatch {
    bytes: Vec<u8>,
    ops: usize,
}

impl WriteBatch {
    /// The form that the log stores: a block, whose keys are in the order of the operations. An
    /// insert comes back as a put.
    pub fn encode(&self) -> Vec<u8> {
        let mut block = BlockWriter::default();
        // An entry's header is at most 4 bytes longer than an operation's, and the marker takes 1.
        block.bytes.reserve(self.bytes.len() + 4 * self.ops + 1);
        for op in self.ops() {
            block.add(op.key, op.outcome());
        }
        block.bytes
    }

    /// Reads what `encode` wrote, or the plain operations of format 1.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut batch = Self::default();
        if bytes.first() == Some(&MARKER) {
            let mut reader = BlockReader::default();
            let mut key = Vec::new();
            while reader.step_key(bytes, &mut key).ok()?.is_some() {
                if key.is_empty() || key.len() > usize::from(u16::MAX) {
                    return None;
                }
                batch.push_decoded(&key, reader.value(bytes));
            }
        } else {
            while !bytes.is_empty() {
                let op = Op::decode(bytes)?;
                batch.push_decoded(op.key, op.outcome());
                bytes = &bytes[op.encoded_len()..];
            }
        }
        Some(batch)
    }

    /// Unlike `push`, this asserts nothing of the key's first byte, which comes from a file.
    fn push_decoded(&mut self, key: &[u8], value: Option<&[u8]>) {
        match value {
            Some(value) => self.append(OpKind::Put, key, &[], value),
            None => self.append(OpKind::Delete, key, &[], &[]),
        };
    }

    /// Adds an operation on the key made of `head` and `tail`, and returns its offset.
    ///
    /// # Panics
    /// If the key is empty or over 65,535 bytes; `MAX_KEY_BYTES` keeps users' keys below that.
    #[inline]
    pub fn push(&mut self, kind: OpKind, head: &[u8], tail: &[u8], value: &[u8]) -> usize {
        debug_assert!(
            head.first().or(tail.first()) != END.first(),
            "no store key starts with the byte 255"
        );
        self.append(kind, head, tail, value)
    }

    #[inline]
    fn append(&mut self, kind: OpKind, head: &[u8], tail: &[u8], value: &[u8]) -> usize {
        let Ok(key_len @ 1..) = u16::try_from(head.len() + tail.len()) else {
            panic!("a store key is 1 to 65,535 bytes");
        };
        let [k0, k1] = key_len.to_le_bytes();
        // A value too long for this field makes a batch that the store refuses to commit.
        let [v0, v1, v2, v3] = (value.len() as u32).to_le_bytes();

        let offset = self.bytes.len();
        self.bytes
            .extend_from_slice(&[kind as u8, k0, k1, v0, v1, v2, v3]);
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(tail);
        self.bytes.extend_from_slice(value);
        self.ops += 1;
        offset
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        self.push(OpKind::Put, key, &[], value);
    }

    pub fn delete(&mut self, key: &[u8]) {
        self.push(OpKind::Delete, key, &[], &[]);
    }

    /// The operation at an offset that `push` returned.
    #[inline]
    pub fn op_at(&self, offset: usize) -> Op<'_> {
        Op::decode(&self.bytes[offset..]).expect("an offset from push")
    }

    pub fn ops(&self) -> impl Iterator<Item = Op<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let op = Op::decode(rest)?;
            rest = &rest[op.encoded_len()..];
            Some(op)
        })
    }

    pub fn op_count(&self) -> usize {
        self.ops
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}
