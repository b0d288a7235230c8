"""Triton kernels. They are imported only once a problem is sent to them, because Triton may be absent."""
