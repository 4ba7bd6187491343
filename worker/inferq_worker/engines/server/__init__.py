"""An OpenAI-compatible server as an engine. It works on whole requests, above tokens and logits."""
