"""`plan --rehearse`: the real network and engine on the meta device, where tensors take no memory."""
