"""Every site on one machine: how requests are grouped and spread over processes."""
