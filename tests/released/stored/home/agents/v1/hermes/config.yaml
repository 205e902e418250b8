# Written once by `clover-serve launch hermes`. Add what you like, and leave `model` as it is.
model:
  provider: custom
  default: clover
  base_url: ${CLOVER_BASE_URL}
  api_key: ${CLOVER_API_KEY}
  context_length: ${CLOVER_CONTEXT}
