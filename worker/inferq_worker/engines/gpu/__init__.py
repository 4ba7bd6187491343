"""What a step needs on a GPU to stay there: paged attention, and logits that are not copied whole."""
