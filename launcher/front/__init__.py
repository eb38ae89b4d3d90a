"""The built-in HTTP front: TGI's API, served by one more gRPC client of the shard."""
