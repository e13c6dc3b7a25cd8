"""`aiotbrdma run`. None of this imports numpy or asyncio, so the command starts at once."""
