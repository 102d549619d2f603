"""Conversations to prompts, by chat templates."""
