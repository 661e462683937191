//! One field of a JSON object, found without copying the others.

use std::fmt;

use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::wire::Text;

/// The JSON text of the value of the field `name`, or the reason why the line is bad.
pub fn find<'a>(object: &'a [u8], name: &str) -> Result<&'a [u8], &'static str> {
    let Ok(values) = values_named(object, name) else {
        return Err("the line is not one object in strict JSON, which has no NaN and no comments");
    };
    match values[..] {
        [value] => Ok(value.get().as_bytes()),
        [] => Err("the object has no field of the name that --field gives"),
        _ => Err("the object has that field more than once"),
    }
}

fn values_named<'a>(object: &'a [u8], name: &str) -> serde_json::Result<Vec<&'a RawValue>> {
    let mut reader = serde_json::Deserializer::from_slice(object);
    let values = reader.deserialize_map(ValuesNamed { name })?;
    reader.end()?;
    Ok(values)
}

/// Collects the values of an object's fields that have this name. Two are enough to show a repeat.
struct ValuesNamed<'n> {
    name: &'n str,
}

impl<'de> Visitor<'de> for ValuesNamed<'_> {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut values = Vec::new();
        while let Some((Text(name), value)) = fields.next_entry()? {
            if name == self.name && values.len() < 2 {
                values.push(value);
            }
        }
        Ok(values)
    }
}
