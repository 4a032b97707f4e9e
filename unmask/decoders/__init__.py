"""One small state machine per way of generating. A decoder plans a request's next step and applies its result."""
