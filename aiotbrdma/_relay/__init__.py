"""`aiotbrdma relay`: it shares this host's streams among programs, and forwards others' rails."""
