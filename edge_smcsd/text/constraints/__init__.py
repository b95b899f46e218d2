"""JSON Schemas, and the grammars that hold a reply to them."""
