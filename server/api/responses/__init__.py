"""OpenAI's Responses API.

handlers           its routes
requests, items    a body to the neutral request
truncation         what is dropped from a conversation that is too long
replies, writer    the answer, whole or as events
store              earlier responses, for `previous_response_id` and item references
"""
