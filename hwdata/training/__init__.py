"""The dataset, crops, batching and sampling."""
