"""USB4STREAM devices: who keeps them open, who borrows them, and the handshake on them."""
