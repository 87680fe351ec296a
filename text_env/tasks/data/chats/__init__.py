"""Reading conversations and chat logs, as any vendor or library writes them."""
