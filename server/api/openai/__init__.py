"""OpenAI's API, with the fields that vLLM, SGLang, LMDeploy and llama.cpp add to it."""
