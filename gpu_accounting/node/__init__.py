"""What runs on a compute node. Every import here is paid for by every GPU job."""
