"""TGI's gRPC protocol. The only package that knows protobuf."""
