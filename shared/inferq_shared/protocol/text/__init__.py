"""The kinds chat, vision and completion."""
