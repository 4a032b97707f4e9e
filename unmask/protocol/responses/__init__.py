"""`/v1/responses`, without storage: a request becomes a chat request, and the chat's deltas become output items."""
