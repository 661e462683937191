//! The writes of one commit, held in the form that a memtable stores.

use super::block::{BlockReader, BlockWriter, MARKER};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpKind {
    /// A put of a key that the caller knows to be absent, or garbage. If the key is deleted soon after,
    /// neither write needs to reach a table.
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

/// The kind, the key's length (`u16`) and the value's (`u32`).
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
        (!key.is_empty()).then_some(Self { kind, key, value })
    }

    /// The key of an operation that is known to be sound.
    #[inline]
    pub fn decode_key(bytes: &'a [u8]) -> &'a [u8] {
        &bytes[OP_HEADER..][..u16::from_le_bytes([bytes[1], bytes[2]]).into()]
    }

    pub fn encoded_len(&self) -> usize {
        OP_HEADER + self.key.len() + self.value.len()
    }

    /// The key's value after this operation.
    pub fn outcome(&self) -> Option<&'a [u8]> {
        (self.kind != OpKind::Delete).then_some(self.value)
    }
}

/// Later operations on a key win over earlier ones.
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
        block.bytes.reserve(self.bytes.len() + 4 * self.ops + 1);
        self.ops().for_each(|op| block.add(op.key, op.outcome()));
        block.bytes
    }

    /// Reads what `encode` wrote, or the plain operations of format 1.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut batch = Self::default();
        let mut push = |key: &[u8], value: Option<&[u8]>| {
            let kind = value.map_or(OpKind::Delete, |_| OpKind::Put);
            let is_sound = (1..=u16::MAX.into()).contains(&key.len());
            is_sound.then(|| batch.push(kind, key, &[], value.unwrap_or_default()))
        };
        if bytes.first() == Some(&MARKER) {
            let (mut reader, mut key) = (BlockReader::default(), Vec::new());
            while reader.step_key(bytes, &mut key).ok()?.is_some() {
                push(&key, reader.value(bytes))?;
            }
        } else {
            while !bytes.is_empty() {
                let op = Op::decode(bytes)?;
                push(op.key, op.outcome())?;
                bytes = &bytes[op.encoded_len()..];
            }
        }
        Some(batch)
    }

    /// Adds an operation on the key made of `head` and `tail`, and returns its offset.
    ///
    /// # Panics
    /// If the key is empty or over 65,535 bytes; `MAX_KEY_BYTES` keeps users' keys below that.
    #[inline]
    pub fn push(&mut self, kind: OpKind, head: &[u8], tail: &[u8], value: &[u8]) -> usize {
        let key_len = u16::try_from(head.len() + tail.len())
            .ok()
            .filter(|&len| len > 0);
        let [k0, k1] = key_len
            .expect("a store key is 1 to 65,535 bytes")
            .to_le_bytes();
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
        std::iter::from_fn(move || Op::decode(rest).inspect(|op| rest = &rest[op.encoded_len()..]))
    }

    pub fn op_count(&self) -> usize {
        self.ops
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}
