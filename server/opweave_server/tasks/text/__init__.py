"""The text tasks: embeddings, classes and ranks, entities, and answers to questions."""
