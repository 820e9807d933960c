"""Model families: how a conversation becomes tokens, and how tokens and pictures become hidden states."""
