"""`plan --rehearse`: the real network and engine on the meta device, where tensors have sizes and no memory."""
