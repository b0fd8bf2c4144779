"""One module for each part of the inspector. A page is a function of the store and a query."""
