//! The fields that each kind of body may have.

/// Which fields a body may have beside its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Keys,
    Claim,
    Removal,
    Ack,
    Failure,
    Requeue,
}

/// The fields of one shape.
pub(super) struct ShapeFields {
    /// Every field's name, with the subjects first.
    pub names: &'static [&'static str],
    /// How many of the names are subjects. A subject says what to act on, and a body has exactly
    /// one.
    pub subjects: usize,
    /// The subjects, as an error's message lists them.
    pub subjects_in_words: &'static str,
}

impl Shape {
    pub(super) fn fields(self) -> ShapeFields {
        /// Every shape starts with the same four subjects.
        macro_rules! keys_and {
            ($($field:literal),*) => { &["keys", "key", "urls", "url", $($field),*] };
        }
        const KEY_FIELDS: usize = 4;

        let only_keys_as_subjects = |names| ShapeFields {
            names,
            subjects: KEY_FIELDS,
            subjects_in_words: "`keys` or `key`",
        };
        match self {
            Self::Keys => only_keys_as_subjects(keys_and![]),
            Self::Claim => only_keys_as_subjects(keys_and![
                "ttl", "lease", "queue", "payloads", "versions", "version"
            ]),
            Self::Ack => only_keys_as_subjects(keys_and!["versions", "version"]),
            Self::Failure => only_keys_as_subjects(keys_and![
                "lease",
                "reason",
                "retry_after",
                "retry",
                "versions",
                "version"
            ]),
            Self::Removal => ShapeFields {
                names: keys_and!["prefix"],
                subjects: KEY_FIELDS + 1,
                subjects_in_words: "`keys`, `key` or `prefix`",
            },
            Self::Requeue => ShapeFields {
                names: keys_and!["reasons", "all"],
                subjects: KEY_FIELDS + 2,
                subjects_in_words: "`keys`, `key`, `reasons` or `all`",
            },
        }
    }
}
