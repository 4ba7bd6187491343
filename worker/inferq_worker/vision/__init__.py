"""Images in prompts: fetching, decoding and naming them by content."""
