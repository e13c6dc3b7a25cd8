"""The classes that `aiotbrdma` exports: argument checks, views, buffers and tokens."""
