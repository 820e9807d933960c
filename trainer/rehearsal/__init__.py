"""`plan --rehearse`: runs the real network and engine on the meta device, where tensors use no memory."""
