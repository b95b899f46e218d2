"""Pictures and sounds, as people have them. It knows no model."""
