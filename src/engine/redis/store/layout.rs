//! The names of the store's keys, and the slots that they fall in. Users' keys are only ever fields
//! and members, so no byte of theirs is read as a hash tag.

/// The format's version. Raise it whenever a name, a script's data or a key's partition changes its
/// meaning.
pub const FORMAT: u32 = 2;

pub const MAX_PARTITIONS: u16 = 4096;

/// The pattern that matches every key of firstseen's.
pub const ALL_KEYS: &str = "firstseen:*";

const SLOTS: usize = 16_384;

/// A hash tag: all keys with the same one live on the same node.
#[derive(Debug, Clone)]
pub struct Tag {
    text: String,
    pub slot: u16,
}

impl Tag {
    fn new(text: String) -> Self {
        let slot = crc16(text.as_bytes()) % SLOTS as u16;
        Self { text, slot }
    }

    pub fn catalog() -> Self {
        Self::new("catalog".into())
    }

    /// A tag for each partition: the least number whose slot lies at the middle of the partition's
    /// share of the slots. A node's share of every set thus follows its share of the slots.
    pub fn of_partitions(partitions: u16) -> Vec<Self> {
        // `Catalog::parse` refuses any other number.
        assert!(
            (1..=MAX_PARTITIONS).contains(&partitions),
            "a store has from 1 to {MAX_PARTITIONS} partitions"
        );
        let partitions = usize::from(partitions);
        let middle_slot = |partition| (2 * partition + 1) * SLOTS / (2 * partitions);
        let slots: Vec<usize> = (0..partitions).map(middle_slot).collect();

        let mut tags = vec![None; partitions];
        let mut missing = partitions;
        let mut number = 0u32;
        while missing > 0 {
            let tag = Self::new(number.to_string());
            if let Ok(partition) = slots.binary_search(&tag.slot.into())
                && tags[partition].is_none()
            {
                tags[partition] = Some(tag);
                missing -= 1;
            }
            number += 1;
        }
        tags.into_iter().flatten().collect()
    }

    pub fn key(&self, name: &str) -> String {
        format!("firstseen:{{{}}}:{name}", self.text)
    }

    /// Whether the key carries this tag.
    pub fn is_on(&self, key: &str) -> bool {
        key.split(['{', '}']).nth(1) == Some(self.text.as_str())
    }
}

/// CRC-16/XMODEM, which the cluster specification prescribes.
fn crc16(bytes: &[u8]) -> u16 {
    const POLYNOMIAL: u16 = 0x1021;
    let mut crc = 0;
    for &byte in bytes {
        crc ^= u16::from(byte) << 8;
        for _ in 0..8 {
            let top_bit = crc >> 15;
            crc = (crc << 1) ^ (top_bit * POLYNOMIAL);
        }
    }
    crc
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_match_the_cluster_specification() {
        assert_eq!(crc16(b"123456789"), 0x31c3);
    }

    #[test]
    fn partitions_are_evenly_spaced() {
        let slots: Vec<_> = Tag::of_partitions(4).iter().map(|tag| tag.slot).collect();
        assert_eq!(slots, [2048, 6144, 10240, 14336]);
        assert_eq!(Tag::of_partitions(MAX_PARTITIONS).len(), 4096);
    }
}
