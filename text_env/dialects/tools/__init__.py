"""Writing tools and their arguments as text, and reading arguments back."""
