"""`plan --rehearse`: runs a real step on the meta device, where tensors use no memory."""
