# Several models, a fallback and a budget. Choose one with --model, or by editing `model:` while a session runs.
model: hosted

models:
  hosted:
    provider: openrouter            # the API key is read from OPENROUTER_API_KEY
    id: openai/gpt-5-mini
    fallback: laptop                # used after the retries have failed
  laptop:
    provider: ollama
    id: qwen3:8b
    context_window: 64000           # start Ollama with OLLAMA_CONTEXT_LENGTH=64000 to match
    price: {input: 0, output: 0}    # max_cost needs a price for every model that it may use
  own:                              # any OpenAI-compatible endpoint
    base_url: http://127.0.0.1:8080/v1
    id: my-model
    api_key: ${MY_ENDPOINT_KEY:-}
    price: {input: 0.30, output: 1.20}

effort: {first: high, later: low}   # high effort for planning, low effort for the later steps

limits:
  max_steps: 40
  max_cost: 0.50                    # per run
  max_session_cost: 5

servers:
  files: {bundled: files, root: .}
