"""LoRA adapters: PEFT's files, and the slots that hold them on a device. gpu/lora.py has the operation."""
