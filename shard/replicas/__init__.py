"""Several shards of one model: who they are, which one gets a request, and how they share a router."""
