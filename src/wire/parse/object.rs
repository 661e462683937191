//! Reads the body's outer object, and hands each field's value to `keys` or `options`.

use std::fmt;

use serde::de::{self, Deserializer, MapAccess, Visitor};

use super::keys::{Keys, OneKey};
use super::pass::Pass;
use super::values::MAX_WORD_BYTES;
use crate::model::Versions;
use crate::service::KeysRequest;
use crate::wire::json::{Text, bad_json};
use crate::wire::problem::{Code, Problem};

impl Pass<'_> {
    pub fn run(mut self, text: &str) -> Result<KeysRequest, Problem> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let read = reader.deserialize_map(Fields(&mut self));
        match read.and_then(|()| reader.end()) {
            Ok(()) => {
                let keys = self.builder.finish();
                let repeat =
                    |one: Option<String>| Versions::repeat(one.as_deref(), keys.positions());
                Ok(KeysRequest {
                    versions: self.request.versions.or_else(|| self.version.map(repeat)),
                    keys,
                    ..self.request
                })
            }
            Err(_) if self.too_many => Err(Code::TooLarge.because(format!(
                "the request has more than the limit of {} keys: send smaller batches, or raise \
                 `max_keys`",
                self.spec.limits.max_keys
            ))),
            Err(error) => Err(bad_json(self.field, &error)),
        }
    }
}

struct Fields<'p, 'a>(&'p mut Pass<'a>);

impl<'de> Visitor<'de> for Fields<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let pass = self.0;
        let (known, subjects, subject_names) = pass.shape.fields();
        let one_subject = || de::Error::custom(format_args!("send exactly one of {subject_names}"));
        let (mut seen, mut has_subject) = (0u16, false);
        while let Some(Text(name)) = map.next_key()? {
            let Some(at) = known.iter().position(|known| *known == name) else {
                let name = &name[..name.floor_char_boundary(MAX_WORD_BYTES)];
                return Err(de::Error::unknown_field(name, known));
            };
            let field = known[at];
            if seen & (1 << at) != 0 {
                return Err(de::Error::duplicate_field(field));
            }
            seen |= 1 << at;
            if at < subjects && std::mem::replace(&mut has_subject, true) {
                return Err(one_subject());
            }
            pass.field = Some(field);
            match field {
                "keys" | "urls" => map.next_value_seed(Keys(pass))?,
                "key" | "url" => {
                    pass.request.single = true;
                    map.next_value_seed(OneKey(pass))?;
                }
                _ => pass.read_option(field, &mut map)?,
            }
            pass.field = None;
        }
        if matches!(pass.version, Some(Some(_))) && pass.request.versions.is_some() {
            return Err(de::Error::custom("send `versions` or `version`, not both"));
        }
        if has_subject {
            Ok(())
        } else {
            Err(one_subject())
        }
    }
}
