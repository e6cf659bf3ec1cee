"""`host train --field`: learning a site's background, and species with no culture, from its own water."""
