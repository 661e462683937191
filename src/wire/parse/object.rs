//! Reads the body's outer object, and hands each field's value to `keys` or `options`.

use std::fmt;

use serde::de::{self, Deserializer, MapAccess, Visitor};

use super::keys::{ManyKeys, OneKey};
use super::options::read_option;
use super::pass::Pass;
use super::values::MAX_WORD_BYTES;
use crate::service::KeysRequest;
use crate::wire::json::{Text, bad_json};
use crate::wire::problem::{Code, Problem};

/// Runs one pass over the body's text.
pub fn read(mut pass: Pass<'_>, text: &str) -> Result<KeysRequest, Problem> {
    match visit_body(&mut pass, text) {
        Ok(()) => Ok(pass.finish()),
        Err(_) if pass.too_many => Err(Code::TooLarge.because(format!(
            "the request has more than the limit of {} keys: send smaller batches, or raise \
             `max_keys`",
            pass.spec.limits.max_keys
        ))),
        Err(error) => Err(bad_json(pass.field, &error)),
    }
}

fn visit_body(pass: &mut Pass<'_>, text: &str) -> serde_json::Result<()> {
    let mut reader = serde_json::Deserializer::from_str(text);
    reader.deserialize_map(Object { pass })?;
    reader.end()
}

struct Object<'p, 'a> {
    pass: &'p mut Pass<'a>,
}

impl<'de> Visitor<'de> for Object<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let pass = self.pass;
        let fields = pass.shape.fields();
        let not_one_subject = || {
            let subjects = fields.subjects_in_words;
            de::Error::custom(format_args!("send exactly one of {subjects}"))
        };

        let mut seen = 0u16;
        debug_assert!(
            fields.names.len() <= u16::BITS as usize,
            "each field of a shape has a bit in `seen`"
        );
        let mut has_subject = false;
        while let Some(Text(name)) = map.next_key()? {
            let Some(index) = fields.names.iter().position(|known| *known == name) else {
                let name = &name[..name.floor_char_boundary(MAX_WORD_BYTES)];
                return Err(de::Error::unknown_field(name, fields.names));
            };
            let field = fields.names[index];
            if seen & (1 << index) != 0 {
                return Err(de::Error::duplicate_field(field));
            }
            seen |= 1 << index;
            if index < fields.subjects {
                if has_subject {
                    return Err(not_one_subject());
                }
                has_subject = true;
            }

            pass.field = Some(field);
            match field {
                "keys" | "urls" => map.next_value_seed(ManyKeys { pass })?,
                "key" | "url" => {
                    pass.request.single = true;
                    map.next_value_seed(OneKey { pass })?;
                }
                _ => read_option(pass, field, &mut map)?,
            }
            pass.field = None;
        }

        if matches!(pass.version, Some(Some(_))) && pass.request.versions.is_some() {
            return Err(de::Error::custom("send `versions` or `version`, not both"));
        }
        if !has_subject {
            return Err(not_one_subject());
        }
        Ok(())
    }
}
