"""The Responses API, as a translation to and from chat completions."""
