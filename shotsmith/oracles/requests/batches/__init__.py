"""Sending requests through OpenAI's and Anthropic's batch APIs."""
