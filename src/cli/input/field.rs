//! One field of a JSON object, found without copying the others.

use std::fmt;

use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::wire::Text;

pub fn find<'a>(object: &'a [u8], name: &str) -> Result<&'a [u8], &'static str> {
    let mut reader = serde_json::Deserializer::from_slice(object);
    let values = reader.deserialize_map(ValuesNamed(name));
    match values
        .and_then(|values| reader.end().map(|()| values))
        .as_deref()
    {
        Ok([value]) => Ok(value.get().as_bytes()),
        Ok([]) => Err("the object has no field of the name that --field gives"),
        Ok(_) => Err("the object has that field more than once"),
        Err(_) => {
            Err("the line is not one object in strict JSON, which has no NaN and no comments")
        }
    }
}

struct ValuesNamed<'n>(&'n str);

impl<'de> Visitor<'de> for ValuesNamed<'_> {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut values = Vec::new();
        while let Some((Text(name), value)) = fields.next_entry()? {
            if name == self.0 && values.len() < 2 {
                values.push(value);
            }
        }
        Ok(values)
    }
}
