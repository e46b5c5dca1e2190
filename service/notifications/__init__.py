"""Mail, chat and webhook notifications."""
