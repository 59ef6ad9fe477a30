"""What the vLLM and SGLang adapters share. Imports neither framework."""
