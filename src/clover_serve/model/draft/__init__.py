"""The drafters' networks: DFlash, DFlash2 and Qwen's MTP head."""
