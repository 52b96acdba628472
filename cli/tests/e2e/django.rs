//! This makes Django's own starter project, `shop`, with one more page at `/`.

use std::path::Path;

use rouse_testkit::Site;

use crate::guides::run;

/// This page shows the variable GREETING.
pub const GREETING_PAGE: &str = "import os\nfrom django.http import HttpResponse\n\
    urlpatterns += [path('', lambda _: HttpResponse(os.environ['GREETING']))]\n";

/// This page adds a row to the database, and shows its id.
pub const COUNTING_PAGE: &str = "from django.contrib.auth.models import Group\n\
    from django.http import HttpResponse\nimport uuid\n\
    urlpatterns += [path('', lambda _: HttpResponse(Group.objects.create(name=uuid.uuid4()).id))]\n";

/// `settings` and `page` are appended to the project's settings.py and urls.py.
pub fn start_project(site: &Site, django_admin: &Path, settings: &str, page: &str) {
    run(site, django_admin, "startproject shop .");
    for (name, text) in [("shop/settings.py", settings), ("shop/urls.py", page)] {
        site.write(name, site.read(name) + text);
    }
}
