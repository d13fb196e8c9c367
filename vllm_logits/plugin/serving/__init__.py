"""What `vllm serve` and Dynamo's workers share."""
