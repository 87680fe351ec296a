"""The client for models that are served through an OpenAI-compatible API. It holds no tensor."""
