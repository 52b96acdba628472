//! This is the file's JSON Schema, for editors.

use serde_json::{Map, Value, json};

use super::{Key, Shape};
use crate::config::root_keys;

pub fn schema() -> Value {
    let mut definitions = Map::new();
    let mut schema = of_shape(&Shape::Table(root_keys()), &mut definitions);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "rouse.toml".into();
    schema["description"] = "The configuration of Rouse, a scale-to-zero gateway.".into();
    schema["definitions"] = definitions.into();
    schema
}

fn of_key(key: &Key, definitions: &mut Map<String, Value>) -> Value {
    let mut schema = of_shape(&key.shape, definitions);
    if schema.is_object() {
        schema["description"] = key.description.into();
    }
    if let Some(default) = &key.default {
        schema["default"] = default.clone();
    }
    schema
}

fn of_shape(shape: &Shape, definitions: &mut Map<String, Value>) -> Value {
    match shape {
        Shape::Value { schema, .. } => schema.clone(),
        Shape::Table(keys) => {
            let properties: Map<String, Value> =
                keys.iter().map(|key| (key.name.into(), of_key(key, definitions))).collect();
            let mut schema = json!({ "type": "object", "additionalProperties": false, "properties": properties });
            let required = keys.iter().filter(|key| matches!(key.shape, Shape::Required(_)));
            let required: Vec<&str> = required.map(|key| key.name).collect();
            if !required.is_empty() {
                schema["required"] = required.into();
            }
            schema
        }
        Shape::Map(entry) => {
            json!({ "type": "object", "additionalProperties": of_shape(entry, definitions) })
        }
        Shape::List(item) => json!({ "type": "array", "items": of_shape(item, definitions) }),
        Shape::Shared(name, shape) => {
            let definition = of_shape(shape, definitions);
            definitions.insert((*name).into(), definition);
            json!({ "$ref": format!("#/definitions/{name}") })
        }
        Shape::TextOr(table) => {
            let mut schema = of_shape(table, definitions);
            schema["type"] = json!(["string", "object"]);
            schema
        }
        Shape::Required(shape) => of_shape(shape, definitions),
        Shape::Ignored => json!({}),
        Shape::Refused => false.into(),
    }
}
