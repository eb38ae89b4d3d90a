"""Batch jobs in OpenAI's JSONL: the input, the output that a job resumes from, and the job."""
