"""JSON Schema: following references, walking subschemas, and the types that a schema allows."""
