"""Workloads and a client for real vLLM engines that sleep in place of a model."""
