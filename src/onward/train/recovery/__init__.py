"""What a run does about spikes, bad batches and a lack of memory."""
