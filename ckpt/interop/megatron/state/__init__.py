"""The handlers of megatron-core's objects. Nothing here imports it until one of its objects has turned up."""
